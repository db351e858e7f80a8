corpus: csv
root: null  # the manifest
encoding: utf-8
classes: all
columns:  # the header of each column; null ignores it
  utterance: utterance
  path: path
  corpus: corpus
  speaker: speaker
  label: label
  group: group
  session: session
  split: split
  start: start
  end: end
  segments: segments
