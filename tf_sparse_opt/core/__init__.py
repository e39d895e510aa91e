"""Plain data: types, gradients, bags and scalars. Nothing here touches a variable."""
