defaults: [pitts30k, _self_]
name: pitts250k
