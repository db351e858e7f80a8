# A separate network for each task, with three hidden layers.
name: sref3
shared: false
