"""Back ends: kernel templates and the toolchain for one kind of processor each."""
