import torch.nn.functional as F

linear = F.linear
