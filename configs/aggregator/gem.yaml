name: gem
p: 3 # the power at the start; it is trained
