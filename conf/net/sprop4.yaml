# Three shared hidden layers, then a hidden layer and an output layer for each task.
name: sprop4
shared: true
head_layers: 1
