/* A C program that ends at once. Given an argument, it prints its mappings. */
#include <stdio.h>

int main(int argc, char **argv)
{
    FILE *maps = argc > 1 ? fopen("/proc/self/maps", "r") : NULL;
    for (int byte; maps && (byte = getc(maps)) != EOF;)
        putchar(byte);
}
