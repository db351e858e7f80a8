corpus: timit
root: ${oc.env:TIMIT_ROOT,null}
include_sa: false
