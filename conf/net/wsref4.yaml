# A control that the paper lacks: wsprop4's dropout without its sharing.
name: wsref4
shared: false
head_layers: 1
without_dropout: [emotion]
