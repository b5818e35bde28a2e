name: tensorboard # it needs the extra of that name
