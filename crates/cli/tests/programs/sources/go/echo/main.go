// The echo program in Go. Its command line is described in ../../../echo.rs. It must compile with Go 1.8.
package main

import (
	"fmt"
	"io"
	"io/ioutil"
	"net"
	"os"
)

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func echo(connection net.Conn) {
	defer connection.Close()
	buffer := make([]byte, 1<<16)
	for {
		count, err := connection.Read(buffer)
		if err == io.EOF {
			return
		}
		check(err)
		_, err = connection.Write(buffer[:count])
		check(err)
	}
}

func server(address string) {
	listener, err := net.Listen("tcp", address)
	check(err)
	for {
		connection, err := listener.Accept()
		check(err)
		go echo(connection)
	}
}

func client(address, source, target string) {
	data, err := ioutil.ReadFile(source)
	check(err)
	connection, err := net.Dial("tcp", address)
	check(err)
	defer connection.Close()
	echoes := make([]byte, len(data))
	for start, end := 0, 0; start < len(data); start = end {
		if end = start + 1 + start%4099; end > len(data) {
			end = len(data)
		}
		_, err = connection.Write(data[start:end])
		check(err)
		_, err = io.ReadFull(connection, echoes[start:end])
		check(err)
	}
	check(ioutil.WriteFile(target, echoes, 0600))
	fmt.Println("done")
	ioutil.ReadAll(os.Stdin)
}

func main() {
	if address := "127.0.0.1:" + os.Args[2]; os.Args[1] == "server" {
		server(address)
	} else {
		client(address, os.Args[3], os.Args[4])
	}
}
