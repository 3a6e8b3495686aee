package main

import (
	"fmt"
	"io"
	"net"
	"os"
)

// splice is the echo program on io.Copy, which Go turns into splice and sendfile.
func splice(arguments []string) {
	if address := loopback(arguments[1]); arguments[0] == "server" {
		spliceServer(address)
	} else {
		spliceClient(address, arguments[2], arguments[3])
	}
}

func spliceServer(address string) {
	listener := must(net.Listen("tcp", address))
	for {
		connection := must(listener.Accept())
		must(io.Copy(connection, connection))
		connection.Close()
	}
}

func spliceClient(address, source, target string) {
	connection, input, output := must(net.Dial("tcp", address)), must(os.Open(source)), must(os.Create(target))
	defer connection.Close()
	for offset, size := int64(0), must(input.Stat()).Size(); offset < size; {
		sent := must(io.Copy(connection, io.LimitReader(input, 1+offset%4099)))
		offset += must(io.CopyN(output, connection, sent))
	}
	fmt.Println("done")
	awaitEndOfInput()
}
