"""What runs in the user's interpreter, whatever the framework. Private to hotdesk."""
