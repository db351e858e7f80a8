# Kang et al.'s network. A list holds candidate values, selected on the training speakers.
name: psnn
block: [15, 16, 17, 18]  # bands, out of 19
kernel_width: [1, 1.5, 2, 3, 4, 6]
anti_reinforcement: [0.1, 1, 10]
first_position: [0, 0.5, 1]  # initial position: 0 is the lowest, and 1 the highest
rounds: 2  # re-estimations of the training tokens' positions
