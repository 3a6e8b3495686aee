<?php
// The echo client, whose command line is described in ../echo.rs. Before that comes the extension to use.
// Each function connects, and returns a function that sends one piece and gives what came back.
declare(strict_types=1);

// The first round trips use only the ordinary calls, so that the special ones meet a connection that is promoted.
const WARM_UP = 300;

function sockets(int $port): Closure
{
    $stream = stream_socket_client("tcp://127.0.0.1:$port");
    $socket = null;
    return function (string $piece, int $trip) use ($stream, &$socket): string {
        if ($trip < WARM_UP || $trip % 5 == 4) {
            fwrite($stream, $piece);
            return stream_get_contents($stream, strlen($piece));
        }
        $socket ??= socket_import_stream($stream);
        socket_write($socket, $piece);
        for ($echo = ''; strlen($echo) < strlen($piece); $echo .= $part) {
            [$readable, $none] = [[$socket], null];
            $part = socket_select($readable, $none, $none, 60) === 1 ? socket_read($socket, 8192) : false;
            if ($part === false || $part === '') {
                throw new RuntimeException("the imported socket got no reply in round trip $trip");
            }
        }
        return $echo;
    };
}

function mysqli(int $port): Closure
{
    $database = new mysqli('127.0.0.1', 'root', '', '', $port);
    return function (string $piece, int $trip) use ($database): string {
        $query = "SELECT '{$database->real_escape_string($piece)}'";
        if ($trip < WARM_UP) {
            return $database->query($query)->fetch_row()[0];
        }
        $database->query($query, MYSQLI_ASYNC);
        $readable = $failed = $idle = [$database];
        if (mysqli_poll($readable, $failed, $idle, 60) !== 1) {
            throw new RuntimeException("mysqli_poll saw no reply in round trip $trip");
        }
        return $database->reap_async_query()->fetch_row()[0];
    };
}

function pdo_pgsql(int $port): Closure
{
    $statement = (new PDO("pgsql:host=127.0.0.1;port=$port;dbname=postgres", 'tester'))->prepare('SELECT ?::text');
    return function (string $piece) use ($statement): string {
        $statement->execute([$piece]);
        return $statement->fetchColumn();
    };
}

[, $extension, , $port, $source, $target] = $argv;
$echo = $extension((int) $port);
$data = file_get_contents($source);
$echoes = [];
for ($offset = 0; $offset < strlen($data); $offset += 1 + $offset % 4099) {
    $echoes[] = $echo(substr($data, $offset, 1 + $offset % 4099), count($echoes));
}
file_put_contents($target, $echoes);
echo "done\n";
stream_get_contents(STDIN);
