/* Each byte's address is its offset in the file, so that one mmap maps the whole image. */

ENTRY(tollfree_image_entry)

PHDRS {
    text PT_LOAD FILEHDR PHDRS FLAGS(5);
    data PT_LOAD FLAGS(6);
    dynamic PT_DYNAMIC;
    tls PT_TLS;
}

SECTIONS {
    HIDDEN(image_start = .);
    . = SIZEOF_HEADERS;
    .text : { *(.text .text.*) } :text
    .rodata : { *(.rodata .rodata.*) }
    tollfree_faults : { KEEP(*(tollfree_faults)) }
    .rela.dyn : ALIGN(8) { HIDDEN(relocations_start = .); *(.rela.*) HIDDEN(relocations_end = .); }
    .dynsym : { *(.dynsym) }
    .dynstr : { *(.dynstr) }
    .gnu.hash : { *(.gnu.hash) }
    .hash : { *(.hash) }

    . = ALIGN(4096);
    .data : { HIDDEN(data_start = .); KEEP(*(.stopover)) *(.data .data.*) } :data
    .got : { *(.got .got.plt) }
    .dynamic : { *(.dynamic) } :data :dynamic
    .tbss : { *(.tbss .tbss.*) } :data :tls
    .bss : ALIGN(4096) { HIDDEN(zeros_start = .); *(.bss .bss.*) HIDDEN(zeros_end = .); } :data

    /DISCARD/ : { *(.eh_frame .eh_frame_hdr .gcc_except_table* .note.* .comment) }
}

ASSERT(SIZEOF(.tbss) <= 2048 - 64, "a thread's variables do not fit in its block")
