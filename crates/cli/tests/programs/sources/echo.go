// The echo program in Go. Its command line is described in ../echo.rs.
package main

import (
	"fmt"
	"io"
	"net"
	"os"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func server(address string) {
	listener := must(net.Listen("tcp", address))
	for {
		connection := must(listener.Accept())
		must(io.Copy(connection, connection))
		connection.Close()
	}
}

func client(address, source, target string) {
	connection, input, output := must(net.Dial("tcp", address)), must(os.Open(source)), must(os.Create(target))
	defer connection.Close()
	for offset, size := int64(0), must(input.Stat()).Size(); offset < size; {
		sent := must(io.Copy(connection, io.LimitReader(input, 1+offset%4099)))
		offset += must(io.CopyN(output, connection, sent))
	}
	fmt.Println("done")
	must(io.ReadAll(os.Stdin))
}

func main() {
	if address := "127.0.0.1:" + os.Args[2]; os.Args[1] == "server" {
		server(address)
	} else {
		client(address, os.Args[3], os.Args[4])
	}
}
