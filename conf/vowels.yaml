defaults:
  - corpus: synthetic
  - model: gaussian
  - hydra_settings
  - _self_

train_on: [men, women]  # speaker groups, or all
test_on: [men, women, children]  # of the speakers also in train_on, a fifth are tested
fold: 0  # selects that fifth: 0 to 4
position: token  # or speaker: one block position for all tokens of a speaker
seed: 0
skip_faulty: false  # true skips faulty tokens, and counts them in the results

corpus:
  classes: all
  labels: null  # renames labels, as in {aw:ah}

cache_dir: ${oc.env:MTLSPEECH_CACHE,null}  # null: the user's cache directory

hydra:
  job:
    name: vowels
  run:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S}_${vowel_run_name:}
  sweep:
    subdir: ${vowel_run_name:}
  help:
    template: |
      Speaker-independent vowel recognition with Kang et al.'s pattern-block network.

      usage: mtlspeech vowels [-m] [KEY=VALUE ...]

        mtlspeech vowels                                one run on synthetic Korean vowels
        mtlspeech vowels -m model=pnn,psnn,gaussian     a sweep: one run for each model
        mtlspeech vowels corpus=hillenbrand corpus.root=DIR train_on=[men] test_on=[children]
        mtlspeech vowels corpus=csv corpus.root=tokens.csv train_on=all test_on=all

      Each run writes a directory under outputs/, which `mtlspeech predict` loads.

      Choices:

      ${choices:corpus,model}

      Settings, such as position=speaker or model.block=100:

      $CONFIG
