defaults:
  - _self_
  - backbone: dinov2 # for method=vlad

train: ??? # a folder with one subfolder a class
test: null # likewise; null: hold out a share of each class
holdout: 0.25
per_class: null # train on this many random images of each class; null: all

method: bow # bow, pyramid or vlad
model: null # a saved model, whose descriptors or words are used in place of new ones
words: null # null: 250 for bow, 600 for pyramid, 16 for vlad
two_stage: false # cluster each image first, then those centres

step: 8 # of dense SIFT, in pixels
bin_size: 4
sampling: grid # grid, random or superpixel
samples: 300 # patches an image, for random and superpixel
levels: 2 # of the pyramid, above the whole image
power: 0.5 # the histograms are raised to this, which tames frequent words; 1 leaves them as they are
mirror: null # count the words of each image's mirror image too; null: if that cross-validates better

curves: false # also draw accuracy against words and against training images a class
curve_words: [25, 50, 100, 250, 500, 1000]
curve_per_class: [5, 10, 20, 40, 80]
repeats: 3 # random draws of the training images for each point

output_dir: null # null: outputs/classify-DATE-TIME
device: auto
seed: 0
skip_damaged: false
