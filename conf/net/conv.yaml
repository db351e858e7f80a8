# Shared convolutions over time and frequency, trained on chunks, with a pooled head for emotion.
name: conv
kind: conv
shared: true
hidden: [128, 128, 128, 128, 128, 128]  # dilated convolutions over time
head_layers: 1
