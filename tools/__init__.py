"""The hw-plugin command. Installed as hw_plugin_tools, so imports in here are relative."""
