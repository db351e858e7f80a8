corpus: iemocap
root: ${oc.env:IEMOCAP_ROOT,null}
merge_excited: true
classes: [angry, happy, neutral, sad]  # or all
improvised_only: false
