// Usage: java PostFile.java (URL FILE CONTENT_TYPE)... Prints each response on a line. All use one connection.

import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;
import java.nio.file.Path;

public class PostFile {
    public static void main(String[] arguments) throws Exception {
        HttpClient client = HttpClient.newHttpClient();
        for (int index = 0; index < arguments.length; index += 3) {
            HttpRequest request = HttpRequest.newBuilder(URI.create(arguments[index]))
                .POST(HttpRequest.BodyPublishers.ofFile(Path.of(arguments[index + 1])))
                .header("Content-Type", arguments[index + 2])
                .build();
            System.out.println(client.send(request, HttpResponse.BodyHandlers.ofString()).body());
        }
    }
}
