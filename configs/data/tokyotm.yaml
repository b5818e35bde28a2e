defaults: [pitts30k, _self_]
name: tokyotm
