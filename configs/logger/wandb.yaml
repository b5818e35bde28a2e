name: wandb
project: netvlad
entity: null
run_name: null
offline: false
id: null # null: a new run; resume= goes on with the same one
