# psnn's features and matcher, with all 19 bands as the only block.
defaults:
  - psnn
  - _self_

name: pnn
block: 19
anti_reinforcement: 0
first_position: 0
rounds: 0
