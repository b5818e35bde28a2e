name: demo
root: ${output_dir}/street # where the generated photos are written
train: 400 # places in each split
val: 100
test: 100
_target_: null # your own reader instead, such as my_module.read_drone; give its arguments as +data.NAME=VALUE
