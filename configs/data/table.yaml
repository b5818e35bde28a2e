name: table
path: ??? # a CSV, TSV or xlsx file, or a survey tool's export
root: null # where its relative image paths start; null: its own folder
radius: 25 # metres within which a match is right
ground_truth: auto # position, or place for the labels in its place column; auto: position if the table has any
