# A separate network for each task, with four hidden layers.
name: sref4
shared: false
head_layers: 1
