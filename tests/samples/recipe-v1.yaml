version: 1
ops:
- horizontal_flip: {p: 1.0}
- mosaic: {size: [160, 160], until_epoch: 5}
- copy_paste: {share: 1.0, max_cover: 1.0}
- grid_distortion: {cells: 2}
- lens_distortion: {k: [0.0, 0.1]}
- elastic: {shift: 4, spacing: 40}
- one_of:
    ops:
    - gamma: {gamma: [0.8, 1.2]}
    - hsv: {}
- erasing: {area: [0.02, 0.05], fill: null}
- gaussian_noise: {sigma: [0.01, 0.02]}
box_rule: rounded
min_visible: 0.25
min_size: 0.0
ignore_value: 255
