/* What every launched program runs at its start and at its exit. The kernel maps 16 pages of a file at each fault, so code that
 * lies together costs two faults where it would cost ten. A name that matches nothing only loses that gain. */
SECTIONS {
    .text.start : {
        *(.plt)
        *crtbegin*.o(.text)
        *(.text.*ARGV_INIT_ARRAY*)
        *(.text.*tollfree_preload5start* .text.*tollfree_preload4next* .text.*tollfree_preload8patching* .text.*tollfree_preload5sites*)
        *(.text.*tollfree_preload5entry9processes5_exit*)
        *(.text.*tollfree_trap* .text.*tollfree_raw7objects* .text.tollfree_trampolines)
        *(.text.*tollfree_startup7seccomp* .text.*tollfree_startup7preload*)
        *(.text.*tollfree_process5start* .text.*tollfree_process4exec7inherit* .text.*tollfree_process7program*own_file*)
        *(.text.*tollfree_process9lifecycle8activate* .text.*tollfree_process9lifecycle6depart* .text.*report_to_parent*)
        *(.text.*tollfree_socket8settings*)
        *(.text.*vdso* .text.*6rustix4weak* .text.*9from_utf8 .text.*12trim_matches* .text.*FlattenCompat*)
        *(.text.*4Once4call .text.*call_once_force* .text.*OnceLock*initialize*)
    }
} INSERT AFTER .fini;

/* The small variables then lie on the last page of the data, which the loader has written already. */
SECTIONS {
    .bss.large : { *(.bss.*5STAGE* .bss.*5table5FIRST* .bss.*5table4ROOT* .bss.*5stubs5AREAS*) }
} INSERT AFTER .bss;
