name: demo
root: ${output_dir}/street # where the generated photos are written
train: 400 # places in each split
val: 100
test: 100
