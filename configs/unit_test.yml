# Mini DALL-E's smallest shape: a combined batch of 2.
batch_size: 1
gradient_accumulation: 2
replication_factor: 1
device_iterations: 1
dataloader_workers: 4
image_size: 256
text_seq_len: 80
truncate_captions: true
fp16: false
bpe_path: ../tokenizers/captions-1024.model
