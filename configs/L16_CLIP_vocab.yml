# Mini DALL-E with CLIP's vocabulary: a combined batch of 15.
batch_size: 1
gradient_accumulation: 15
replication_factor: 1
device_iterations: 1
dataloader_workers: 4
image_size: 256
text_seq_len: 80
truncate_captions: true
fp16: true
