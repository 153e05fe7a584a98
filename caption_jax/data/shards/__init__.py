"""Sharded data sets, whose files contain both images and captions: WebDataset, Parquet and TFDS."""
