# Three shared hidden layers, then an output layer for each task.
name: sprop3
shared: true
