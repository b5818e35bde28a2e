# Your own reader. Give one of these two, and its arguments as +data.NAME=VALUE.
name: null # what it is registered as, by netvlad.register_reader
_target_: null # or where it is, such as my_module.read_drone
