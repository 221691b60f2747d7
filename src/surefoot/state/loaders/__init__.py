"""`Resumable`. Every module here but `resumable` imports PyTorch."""
