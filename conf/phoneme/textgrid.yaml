corpus: textgrid
root: null
alignments: null  # the label files' tree, when it is not under the root
speaker: auto  # or folder, parent_folder, top_folder, prefix, or a number of characters
corpus_name: null
tier: phones
keep_stress: false
empty_is_silence: true
