version: 1
pipeline: pipeline.config
pretrained: s3://models/ssd.tar.gz
checkpoint: model.ckpt
train: [echo, $pipeline, $label_map, $train_dir, $steps]
evaluate: [echo, $eval_dir]
export: [echo, --from=$checkpoint, $export_dir]
environment: [A=1]
evaluate_environment: [CUDA_VISIBLE_DEVICES=]
evaluate_seconds: 300
sync_seconds: 30
mail: {host: smtp.example.org, to: me@example.org}
