import java.io.IOException;
import java.io.OutputStream;
import java.net.InetSocketAddress;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;

/** What the Java echo programs share. Their command line is described in ../echo.rs. */
abstract class Echo {
    abstract void serve(InetSocketAddress address) throws IOException;

    abstract void connect(InetSocketAddress address) throws IOException;

    /** Sends a piece, and returns as many bytes as it had. */
    abstract byte[] exchange(byte[] piece) throws IOException;

    void run(String[] args) throws IOException {
        var address = new InetSocketAddress("127.0.0.1", Integer.parseInt(args[1]));
        if (args[0].equals("server")) {
            serve(address);
            return;
        }
        connect(address);
        byte[] data = Files.readAllBytes(Path.of(args[2]));
        try (OutputStream echoes = Files.newOutputStream(Path.of(args[3]))) {
            for (int start = 0, end; start < data.length; start = end) {
                end = Math.min(data.length, start + 1 + start % 4099);
                echoes.write(exchange(Arrays.copyOfRange(data, start, end)));
            }
        }
        System.out.println("done");
        System.in.readAllBytes();
    }
}
