name: wandb # add any other argument of Lightning's WandbLogger or of wandb.init with +logger.NAME=VALUE
project: netvlad
entity: null
run_name: null
group: null
tags: []
notes: null
offline: false
id: null # null: a new run; resume= goes on with the same one
