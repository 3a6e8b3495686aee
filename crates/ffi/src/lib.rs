//! `libtollfree.so`: the library that `tollfree run` preloads. Its exports are pinned in `exports.txt`.

use tollfree_interpose as _;
