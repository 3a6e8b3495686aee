package main

/*
#include <stddef.h>
#include <unistd.h>

static void reverse(char *bytes, size_t size)
{
    // A call through libc, on a thread that also makes Go's own.
    close(dup(2));
    for (size_t left = 0, right = size - 1; left < right; left++, right--) {
        char byte = bytes[left];
        bytes[left] = bytes[right];
        bytes[right] = byte;
    }
}
*/
import "C"
import "unsafe"

func reverse(bytes []byte) {
	C.reverse((*C.char)(unsafe.Pointer(&bytes[0])), C.size_t(len(bytes)))
}
