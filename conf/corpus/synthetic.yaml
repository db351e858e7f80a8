# The seven Korean vowels, synthesised for 15 men, 15 women and 15 children.
corpus: synthetic
root: null
