"""What a disk can do to a file."""


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) * 3 // 4] ^= 1
    path.write_bytes(content)


def lose(path):
    path.unlink()


DAMAGES = (truncate, flip, lose)
