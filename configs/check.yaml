defaults:
  - _self_
  - data: demo

output_dir: null # for the plot and the split table; null: outputs/check-DATE-TIME
skip_damaged: false # unreadable images are a note, and no fault
