"""The references and error bounds of the operators that read a picture at computed places."""
