# Mini DALL-E on a POD64: a combined batch of 16,384 (6 GiB as float16, 3 GiB with --byteio).
batch_size: 2
gradient_accumulation: 512
replication_factor: 16
device_iterations: 1
dataloader_workers: 64
image_size: 256
text_seq_len: 80
truncate_captions: true
fp16: true
bpe_path: ../tokenizers/captions-1024.model
