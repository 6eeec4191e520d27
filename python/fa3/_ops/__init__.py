"""The operators that autograd and torch.compile see. An eager call that needs neither goes around them."""
