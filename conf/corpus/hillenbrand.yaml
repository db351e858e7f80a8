corpus: hillenbrand
root: null
spans: true  # false detects each vowel instead of reading the corpus's annotated times
