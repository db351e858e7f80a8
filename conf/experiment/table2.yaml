# @package _global_
# Table 2 of Kim and Park 2020: six networks on two features.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      net: sref3,sprop3,wsprop3,sref4,sprop4,wsprop4
      feat: mspec,mfcc
