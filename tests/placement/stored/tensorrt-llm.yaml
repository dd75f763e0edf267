initial_global_assignments:
  1: [3, 0, 1, 2, 3, 1]
  3: [2, 1, 0, 0, 3, 2]
layer_updates_per_iter: 0
num_slots: 6
