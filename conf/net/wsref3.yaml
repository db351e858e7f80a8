# A control that the paper lacks: wsprop3's dropout without its sharing.
name: wsref3
shared: false
without_dropout: [emotion]
