"""What a conversation needs on its way to the model, and a reply on its way back."""
